"""What is particular to S3. The behaviour that it shares with a folder is in test_store.py."""

from concurrent.futures import ThreadPoolExecutor

import obstore
import pytest
from obstore.store import S3Store

from service.errors import StoreUnavailable
from service.storage.bucket import BucketMisconfigured, BucketObjects
from tests.service import models
from tests.service.harness import Server, assert_error
from tests.service.seaweed import KEYS, free_ports


@pytest.fixture
def url(seaweed, aws):
    aws(seaweed.env)
    return seaweed.new_url()


@pytest.mark.slow
def test_a_large_file_goes_in_parts(url, tmp_path):
    (tmp_path / "large").write_bytes(bytes(17 << 20))
    BucketObjects(url).put_file("large", tmp_path / "large")
    stored = obstore.head(S3Store.from_url(url, client_options={"allow_http": True}), "large")
    assert stored["e_tag"].strip('"').endswith("-3")  # S3 appends the number of parts.


@pytest.mark.slow
def test_listings_go_beyond_a_page(url):
    objects, names = BucketObjects(url), {f"{index:04}" for index in range(1010)}
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda name: objects.create(f"many/{name}/key", b""), names))
    assert sorted(objects.keys("many")) == sorted(f"many/{name}/key" for name in names)
    assert sorted(objects.children("many")) == sorted(names)


@pytest.mark.slow
def test_a_prefix_holds_a_store_of_its_own(url):
    BucketObjects(f"{url}/a/").create("names/key", b"")
    assert [BucketObjects(f"{url}/{prefix}").keys("names") for prefix in ("a", "ab")] == [["names/key"], []]


@pytest.mark.slow
def test_a_missing_bucket_and_wrong_keys_are_named(seaweed, url, aws):
    with pytest.raises(StoreUnavailable, match='"absent" does not exist'):
        BucketObjects("s3://absent/prefix").keys("names")
    aws(seaweed.env | {"AWS_SECRET_ACCESS_KEY": "another-dummy"})
    with pytest.raises(StoreUnavailable, match="credentials"):
        BucketObjects(url).keys("names")


@pytest.mark.slow
def test_a_server_that_would_overwrite_is_never_written_to(url, monkeypatch):
    put = obstore.put
    monkeypatch.setattr(obstore, "put", lambda store, key, content, mode: put(store, key, content))
    with pytest.raises(StoreUnavailable, match="If-None-Match"):
        BucketObjects(url).create("names/emb/1.json", b"{}")
    assert BucketObjects(url).keys("names") == []


def test_an_endpoint_needs_its_scheme(aws):
    aws(KEYS | {"AWS_ENDPOINT_URL": "127.0.0.1:8333"})
    with pytest.raises(BucketMisconfigured, match="https://"):
        BucketObjects("s3://bucket")


def test_a_server_starts_while_its_bucket_is_down(tmp_path):
    (closed,) = free_ports(1)
    env = KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{closed}"}
    server = Server(tmp_path / "data", "--store=s3://bucket/prefix", env=env)
    try:
        assert (server.http.get("/health/ready").status_code, server.client.health().status) == (
            200,
            "degraded",
        )
        assert_error(server.optimize(models.dense()), 503, "store_unavailable", "cannot be reached")
        assert_error(server.infer("dense", {}), 503, "store_unavailable")
    finally:
        server.stop()
