"""Case documents: ``<op>-test-cases.md`` read, its cases run on a rank, and each judged against the reference."""

from .check import check_document, list_cases
from .options import DocumentOptions

__all__ = ["DocumentOptions", "check_document", "list_cases"]
