import pytest

from tests.support.payment_webhooks import PaymentWebhook


@pytest.fixture
async def tenant(engine):
    return await engine.create_tenant()


@pytest.fixture
def create_webhook(tenant, receiver):
    """A factory for endpoints of `tenant`, whose mock receiver sends `responses` in order."""

    async def create(*responses, api=None, **options):
        return await PaymentWebhook.create(tenant, receiver.create_endpoint(*responses, **options), api)

    return create


@pytest.fixture
async def webhook(create_webhook):
    return await create_webhook()
