"""Classifies a request's result as a signal of the receiver's load."""

from enum import Enum, auto


class Outcome(Enum):
    ANSWERED = auto()  # a response that matches no outcome below, whether or not its status is 2xx
    OVERLOADED = auto()  # a fast 502, 503 or 504
    THROTTLED = auto()  # 429
    UNANSWERED = auto()  # a timeout, a connection error, or a slow 5xx
    NOT_SENT = auto()  # no request was sent, or an internal error ended the request
