import pytest
from support.vendors.scripted_upstream import ScriptedUpstream, run_app

import misclick


@pytest.fixture(scope="module")
def upstream_server():
    upstream = ScriptedUpstream()
    with run_app(upstream.app) as upstream.url:
        yield upstream


@pytest.fixture
def upstream(upstream_server):
    upstream_server.reset()
    return upstream_server


@pytest.fixture(scope="module")
def proxy_url(upstream_server):
    with run_app(misclick.proxy_app(upstream_server.url)) as url:
        yield url
