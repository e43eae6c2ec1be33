"""The fused operators, one group a file. A file has each one's kernel, gradient and public function.

Nothing else lists them: the back ends, ``hp-verify limits``, the verifier and the manual read ``kernels.KERNELS`` and
``calling.OPERATORS``.
"""
