"""What pytest needs under QEMU: the host's LLVM, and the tests that the emulator cannot run."""

import os

import pytest

from tests.aarch64 import native_llvm

# A test is left out if its name, with its parameters, starts with one of these.
LEFT_OUT = {
    "QEMU ignores RLIMIT_AS and RLIMIT_DATA": [
        "test_a_call_works_or_raises_and_works_once_the_limit_is_lifted",
        "test_a_library_that_cannot_be_mapped_is_a_lack_of_memory",
        "test_torch_is_not_half_imported",
        "test_a_limit_on_data_leaves_out_the_code_of_libraries",
        "test_threads_that_cannot_be_started_are_done_without",
        "test_calls_before_one_that_gets_no_scratch_memory_run",
    ],
    "QEMU 7.2 aborts a child that starts a thread, if its parent had another at the fork": [
        "test_the_child_can_do_what_the_thread_was_doing",
        "test_the_thread_may_use_and_import_modules_that_have_fork_handlers",
        "test_the_thread_may_wait_for_another_that_begins_a_call",
        "test_a_fork_goes_ahead_if_the_thread_waits_for_it",
        "test_threads_that_plan_without_a_pause_let_a_fork_through",
        "test_a_fork_while_another_thread_compiles",
        "test_a_child_works_after_threaded_work[torch's work",
        "test_a_child_forked_before_the_first_call_has_threads_and_can_use_torch",
        "test_a_child_that_is_the_first_to_import_us_may_fork_at_once",
        "test_every_child_has_threads_even_if_it_is_the_first_to_import_us",
    ],
    "ThreadSanitizer starts its program anew, and the kernel cannot start an AArch64 one": [
        "test_a_scenario_has_no_data_race",
    ],
    "QEMU runs out of time on its 200 billion multiply-adds": [
        "test_ctrl_c_stops_a_replay_and_run_calls_between_calls",
    ],
    "QEMU has a thread of its own, which this would count as a helper": [
        "test_a_scenario[absent_helpers]",
    ],
}


def pytest_configure():
    native_llvm.use(os.environ["HOST_PYTHON"], os.environ["HOST_CHECKOUT"])


def pytest_collection_modifyitems(items):
    for item in items:
        for reason, names in LEFT_OUT.items():
            if item.name.startswith(tuple(names)):
                item.add_marker(pytest.mark.skip(reason))
