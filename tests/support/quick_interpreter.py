"""Keeps Triton's interpreter from repeating its work. It computes and refuses the same things."""

import dataclasses
import operator

import numpy as np


def install():
    _patch_language_once_a_launch()
    _skip_unused_overflow_checks()
    _describe_each_type_once()
    _broadcast_each_pair_of_types_once()
    _check_each_pair_of_operands_once()


def _patch_language_once_a_launch():
    """The interpreter does it again for each call of a helper, which takes most of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _skip_unused_overflow_checks():
    """The interpreter repeats each int32 operation in 64 bits for an assertion that is off."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _describe_each_type_once():
    """The interpreter works out the same few shapes and NumPy dtypes for every operation."""
    from triton.language import core
    from triton.runtime import interpreter

    initialise, blocks = core.block_type.__init__, {}
    wrap, tensors = core.tensor.__init__, {}
    look_up, found = interpreter._get_np_dtype, {}

    def initialise_block(self, element_ty, shape):
        key = element_ty.name, *map(operator.index, shape)
        if key not in blocks:
            initialise(self, element_ty, shape)
            blocks[key] = vars(self)
        vars(self).update(blocks[key])

    def initialise_tensor(self, handle, type):
        if type.name not in tensors:
            wrap(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type)

    def numpy_dtype(dtype):
        if dtype.name not in found:
            found[dtype.name] = look_up(dtype)
        return found[dtype.name]

    core.block_type.__init__, core.tensor.__init__ = initialise_block, initialise_tensor
    interpreter._get_np_dtype = numpy_dtype


def _broadcast_each_pair_of_types_once():
    """The interpreter decides, and may refuse, the first time. Its answer is then applied."""
    from triton.language.core import tensor
    from triton.runtime import interpreter

    semantic, answers = interpreter.interpreter_semantic, {}
    broadcast = semantic.broadcast_impl_value

    def changed(before, after):
        data = after.handle.data
        return None if after is before else (after.type, data.shape, data.dtype)

    def spread(value, type, shape, dtype):
        data = np.empty(shape, dtype)
        data[...] = value.handle.data
        return tensor(interpreter.TensorHandle(data, value.handle.dtype.scalar), type)

    def broadcast_again(left, right):
        key = left.type.name, right.type.name
        if key not in answers:
            results = broadcast(left, right)
            answers[key] = tuple(map(changed, (left, right), results))
            return results
        first, second = answers[key]
        return spread(left, *first) if first else left, spread(right, *second) if second else right

    semantic.broadcast_impl_value = broadcast_again


def _check_each_pair_of_operands_once():
    """If no tensor needed a cast, only a broadcast is left to do again. Numbers stay converted."""
    from triton.language.core import tensor
    from triton.runtime.interpreter import interpreter_semantic as semantic

    check, converted = semantic.binary_op_type_checking_impl, {}

    def kind(operand):
        return operand.type.name if type(operand) is tensor else repr(operand)

    def check_again(left, right, *rules, **named_rules):
        key = kind(left), kind(right), *rules, *named_rules.items()
        if numbers := converted.get(key):
            first, second = numbers
            return semantic.broadcast_impl_value(
                left if first is None else first, right if second is None else second
            )
        results = check(left, right, *rules, **named_rules)
        pairs = list(zip((left, right), results, strict=True))
        if len(converted) > 2000:  # A loop's counter is a number too.
            converted.clear()
        if all(old.dtype == new.dtype for old, new in pairs if type(old) is tensor):
            converted[key] = [None if type(old) is tensor else new for old, new in pairs]
        return results

    semantic.binary_op_type_checking_impl = check_again
