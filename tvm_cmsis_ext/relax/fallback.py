def compile_group(*a):
    raise NotImplementedError
