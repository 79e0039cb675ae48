"""The intermediate representation: from sizes and indices up to graphs, programs and kernels."""
