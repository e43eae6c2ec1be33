"""Which Triton the sanitizer needs, and how to install it."""

import sys

#: The release of Triton whose interpreter is patched.
SUPPORTED = "3.9"
HOW_TO_INSTALL = "run `pip install 'hyper-parallel-verify[triton]'`, or `pip install '.[triton]'` in a checkout"
if sys.version_info < (3, 11):  # that release has no wheel for it
    HOW_TO_INSTALL = f"on Python 3.11 or later, {HOW_TO_INSTALL}"
