"""A configuration table that was not loaded."""

import pytest

from tidings.core.config import TABLE_ATTRIBUTES, Config
from tidings.storage.config_loader import TABLE_NAMES


@pytest.mark.parametrize("table", TABLE_NAMES)
def test_reading_a_table_that_was_not_loaded_raises(table):
    config, attribute = Config(), TABLE_ATTRIBUTES[table]
    assert getattr(config.restrict_to_tables([table]), attribute) is getattr(config, attribute)
    with pytest.raises(AttributeError, match=attribute):
        getattr(config.restrict_to_tables(set(TABLE_NAMES) - {table}), attribute)


def test_the_index_of_endpoints_is_hidden_with_them():
    with pytest.raises(AttributeError):
        Config().restrict_to_tables(["markers"]).get_owner_endpoints("messages", "project:prj_1")
