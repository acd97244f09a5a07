"""Stands in for SGLang's kernels, which it imports on a CPU too but which need a GPU's driver. None may be called."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*arguments, **options):
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU")

    return kernel
