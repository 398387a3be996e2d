import pytest

from tests.support.payment_producer import PaymentProducer


@pytest.fixture
def producer():
    return PaymentProducer()
