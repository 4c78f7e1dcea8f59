"""`Counter`, which the library, evaluation, batch jobs and the server all use."""

from headcount.inference.counter import Counter
from headcount.inference.result import CountResult

__all__ = ["CountResult", "Counter"]
