"""A queue that is FIFO for each tenant and round robin between tenants."""

from collections import OrderedDict


class RoundRobinQueue[T]:
    __slots__ = ("_items_by_tenant",)

    def __init__(self) -> None:
        self._items_by_tenant: dict[str, OrderedDict[T, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._items_by_tenant)

    def append(self, tenant: str, item: T) -> None:
        self._items_by_tenant.setdefault(tenant, OrderedDict())[item] = None

    def pop_next(self) -> T:
        tenant = next(iter(self._items_by_tenant))
        items = self._items_by_tenant.pop(tenant)
        item, _ = items.popitem(last=False)
        if items:
            self._items_by_tenant[tenant] = items
        return item

    def discard(self, tenant: str, item: T) -> bool:
        """Remove `item`, and return whether it was queued."""
        if item not in (items := self._items_by_tenant.get(tenant, OrderedDict())):
            return False
        del items[item]
        if not items:
            del self._items_by_tenant[tenant]
        return True
