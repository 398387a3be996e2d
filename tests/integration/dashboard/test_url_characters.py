"""Characters that RFC 3986 forbids in a query, but that browsers send unescaped."""

from tests.support.dashboard import get_section_path

QUERY = "?fields=a|b&ids[]=1&power=2^3&filter={x}"


async def test_raw_query_characters_are_saved_and_sent_unchanged(tenant, owner_client, receiver):
    api_endpoint, form_endpoint = receiver.create_endpoint(), receiver.create_endpoint()
    endpoint = await tenant.create_message_endpoint(api_endpoint, url=api_endpoint.url + QUERY)
    assert endpoint["url"] == api_endpoint.url + QUERY
    page = await owner_client.submit(
        get_section_path(tenant, "messages") + "/new", url=form_endpoint.url + QUERY
    )
    assert page.status == 200
    await tenant.engine.publish("messages", tenant.build_message())
    for mock_endpoint in api_endpoint, form_endpoint:
        [request] = await mock_endpoint.wait_for_requests(1)
        assert mock_endpoint.origin + request.path == mock_endpoint.url + QUERY
