"""The steps of lowering that give a program's sequential meaning to the threads of a GPU."""
