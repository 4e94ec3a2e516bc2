from fp8conv.errors import InputError
