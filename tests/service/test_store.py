"""The store and the registry without a server, on a folder and on a store that behaves like a bucket."""

import asyncio
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest
from obstore.store import MemoryStore

from engine import Options
from service.builds.jobs import Jobs, JobStep
from service.errors import InUse, NotFound, StoreUnavailable
from service.registry import Registry
from service.schemas import Job
from service.storage.objects import FolderObjects, Objects, fresh_token
from service.storage.records import MODEL_PATH, Blob, Manifest, Record, network_id, now
from service.storage.store import Store


@pytest.fixture(params=["folder", "bucket"])
def objects(request, tmp_path):
    return FolderObjects(tmp_path / "store") if request.param == "folder" else Objects(MemoryStore())


@pytest.fixture
def add(objects, tmp_path):
    def add_network(registry, content):
        (tmp_path / MODEL_PATH).parent.mkdir(exist_ok=True)
        (tmp_path / MODEL_PATH).write_bytes(content)
        files = Manifest(model=blob(content))
        its_id = network_id(files, {})
        upload = Store(objects).put_upload(its_id, files, tmp_path)
        registry.add(
            Record(
                network_id=its_id,
                created=now(),
                options={},
                upload=upload,
                files=files,
                inputs=[],
                outputs=[],
            )
        )
        return its_id

    return add_network


def blob(content, name="file"):
    return Blob(name=name, size=len(content), sha256=hashlib.sha256(content).hexdigest())


def opened(objects):
    registry = Registry(Store(objects))
    registry.refresh()
    return registry


def test_network_ids_never_change():
    plain = Manifest(model=blob(b"model"))
    full = Manifest(
        model=blob(b"model"), data=[blob(b"2", "é/b"), blob(b"1", "a")], samples=[blob(b"y"), blob(b"x")]
    )
    options = Options(
        reduce_fp32_to_bf16=True,
        hybrid_int8=True,
        scope="network",
        backends=["cpuref", "CpuAcc"],
        pin_backends={"b*": "cpuort", "Add": "CpuRef"},
        keep_fp32=["z", "Größe"],
        guard=False,
        max_error=1,
    )
    assert network_id(plain, Options().changed()) == "037924cdbfbaac96c4272afd"
    assert (
        network_id(plain, Options(reduce_fp32_to_fp16=True, scope="network", max_error=0.01).changed())
        == "dfdcd14b00f4f07f7bc0c467"
    )
    assert network_id(full, options.changed()) == "4dc27b2659f475f81fd9ec47"


def test_the_id_is_the_documented_hash_and_ignores_file_names():
    digest = hashlib.sha256(b"model").hexdigest()
    text = f'{{"data":{{}},"model":"{digest}","options":{{"guard":false}},"samples":["{digest}"]}}'
    files = Manifest(model=blob(b"model", "any.onnx"), samples=[blob(b"model", "any.npz")])
    assert network_id(files, {"guard": False}) == hashlib.sha256(text.encode()).hexdigest()[:24]


def test_a_store_in_format_1_opens_whatever_fields_were_added(objects, tmp_path):
    its_id, upload = "ab" * 12, f"{'ab' * 12}-{'0' * 32}"
    stored = {"name": "m.onnx", "size": 1, "sha256": hashlib.sha256(b"1").hexdigest()}
    head = {"format": 1, "created": "2026-12-25T12:00:00Z", "network_id": its_id, "added_later": 1}
    record = head | {
        "options": {"reduce_fp32_to_fp16": True},
        "upload": upload,
        "files": {"model": stored, "data": [stored | {"name": "w/a.bin"}], "samples": [stored]},
        "inputs": [{"name": "x", "dtype": "float32", "shape": ["n", 4, None], "quantization": None}],
        "outputs": [{"name": "y", "dtype": "sequence<int64>", "shape": None, "quantization": None}],
        "raised": [{"name": "fc", "sources": ["fc"], "reason": "why", "cost": None}],
    }
    documents = {
        f"networks/{its_id}.json": record,
        "names/!emb/1.json": head,
        "names/!emb/2.json": head,
        "names/!emb/2.retired": {"format": 1, "created": "2026-12-25T12:00:00Z"},
    } | {f"uploads/{upload}/{name}": 1 for name in ("model", "data-0", "sample-0")}
    for key, document in documents.items():
        objects.create(key, json.dumps(document).encode())
    target = opened(objects).resolve("Emb")
    assert (target.version, target.record.raised[0].sources) == (1, ["fc"])
    Store(objects).fetch_upload(target.record, tmp_path / "fetched")
    assert (tmp_path / "fetched/source/w/a.bin").read_bytes() == b"1"


def test_racing_servers_take_distinct_gapless_versions(objects, add):
    registries = [opened(objects) for _ in range(8)]
    ids = [add(registry, bytes([index])) for index, registry in enumerate(registries)]
    with ThreadPoolExecutor(8) as pool:
        targets = list(pool.map(lambda registry, its_id: registry.publish("emb", its_id), registries, ids))
    assert sorted(target.version for target in targets) == list(range(1, 9))
    assert [opened(objects).resolve(f"emb:{target.version}").record.network_id for target in targets] == ids


def test_two_servers_that_store_one_network_keep_one_copy(objects, add):
    first, second = opened(objects), opened(objects)
    its_id = add(first, b"same")
    assert add(second, b"same") == its_id
    assert objects.children("uploads") == [second.resolve(its_id).record.upload]


@pytest.mark.parametrize("interrupted", ["delete_record", "create_version"])
def test_a_delete_that_races_a_publish_leaves_no_dangling_version(objects, add, interrupted):
    store = Store(objects)
    slow, quick = Registry(store), opened(objects)
    its_id, original = add(slow, b"model"), getattr(store, interrupted)

    def after_the_other_server(*arguments):
        quick.publish("emb", its_id) if interrupted == "delete_record" else quick.delete(its_id)
        return original(*arguments)

    setattr(store, interrupted, after_the_other_server)
    if interrupted == "delete_record":
        with pytest.raises(InUse):
            slow.delete(its_id)
        assert opened(objects).resolve("emb").record.network_id == its_id
    else:
        with pytest.raises(NotFound):
            slow.publish("emb", its_id)
        assert opened(objects).names() == []


def test_a_crash_while_retiring_a_name_never_rolls_it_back(objects, add):
    registry = opened(objects)
    for content in (b"1", b"2", b"3"):
        registry.publish("emb", add(registry, content))
    for _ in range(2):
        store, calls = Store(objects), count()

        def retire_one_then_crash(name, number, calls=calls):
            if next(calls):
                raise SystemExit
            Store(objects).retire_version(name, number)

        store.retire_version = retire_one_then_crash
        with suppress(SystemExit):
            Registry(store).retire("emb")
        assert opened(objects).resolve("emb").version == 3
    assert opened(objects).versions("emb") == [3]


def test_names_that_differ_in_case_have_keys_that_differ_in_more(objects, add):
    registry = opened(objects)
    for name in ("Emb", "emb", "a.."):
        registry.publish(name, add(registry, name.encode()))
    assert len({key.lower() for key in objects.keys("names")}) == 3
    assert opened(objects).names() == ["Emb", "a..", "emb"]


def test_the_sweep_takes_only_old_files_that_no_record_may_name(objects, add):
    registry, store = opened(objects), Store(objects)
    kept, orphaned, unreadable = (add(registry, content) for content in (b"1", b"2", b"3"))
    for its_id in (orphaned, unreadable):
        store.delete_record(its_id)
    objects.create(f"networks/{unreadable}.json", b'{"format": 2}')
    store.append_job_step(fresh_token(), 0, b"{}")
    store.sweep()
    assert (len(objects.children("uploads")), len(objects.children("jobs"))) == (3, 1)
    store.sweep(older_than=-1)
    assert ({upload[:24] for upload in objects.children("uploads")}, objects.children("jobs")) == (
        {kept, unreadable},
        [],
    )


def test_a_damaged_upload_is_noticed_before_it_is_built(objects, add, tmp_path):
    registry = opened(objects)
    record = registry.resolve(add(registry, b"model")).record
    objects.delete(f"uploads/{record.upload}/model")
    objects.create(f"uploads/{record.upload}/model", b"modem")
    with pytest.raises(StoreUnavailable, match="damaged"):
        Store(objects).fetch_upload(record, tmp_path / "fetched")


def test_a_job_with_no_result_by_its_deadline_reads_as_failed(objects):
    job = Job(
        job_id=fresh_token(),
        status="running",
        stage="lower",
        progress=0.3,
        created=now(),
        deadline="2020-01-01T00:00:00Z",
    )
    Store(objects).append_job_step(job.job_id, 0, JobStep(job=job).model_dump_json().encode())
    read = asyncio.run(Jobs(Store(objects)).get(job.job_id))
    assert (read.status, read.code, read.stage) == ("failed", "build_failed", "lower")
