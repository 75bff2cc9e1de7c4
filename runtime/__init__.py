"""Running a program: the interpreter, the package loader and the C runtime."""
