"""Maps the name of each event kind to its `Kind`."""

from typing import Literal

from tidings.core.kind import Kind
from tidings.kinds.audit.kind import AUDIT
from tidings.kinds.messages.kind import MESSAGES
from tidings.kinds.payments.kind import PAYMENTS

KindName = Literal["payments", "audit", "messages"]
KINDS: dict[str, Kind] = {kind.name: kind for kind in (PAYMENTS, AUDIT, MESSAGES)}
