"""What a compiler needs to build a program against the prefix."""

from infini.cpp import PREFIX

COMPILER = [f"-I{PREFIX}/include", "-DWITH_CPU=1"]
LINKER = [f"-L{PREFIX}/lib", f"-Wl,-rpath,{PREFIX}/lib", "-linfiniops", "-linfinirt"]
