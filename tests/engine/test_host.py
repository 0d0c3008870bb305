import pytest

from engine.runtime import host

V2 = "0::/pod/app"
V1 = "5:memory:/pod/app\n4:cpu,cpuacct:/pod/app\n3:cpuset:/elsewhere\n0::/"
UNLIMITED_V1 = "9223372036854771712"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def v1(folder, quota, memory):
    return {
        f"cpu/{folder}/cpu.cfs_quota_us": quota,
        f"cpu/{folder}/cpu.cfs_period_us": 100000,
        f"memory/{folder}/memory.limit_in_bytes": memory,
    }


def v2(folder, quota, memory):
    return {f"{folder}/cpu.max": f"{quota} 100000", f"{folder}/memory.max": memory}


CGROUPS = {
    "no cgroups": ("", {}, (None, None)),
    "v2, unlimited": (V2, v2("pod/app", "max", "max"), (None, None)),
    "v2, a parent": (V2, v2("pod", 150000, 4096) | v2("pod/app", 400000, "max"), (1.5, 4096)),
    "v2, a sibling": (V2, v2("pod/other", 150000, 4096) | v2("pod/app", "max", 8192), (None, 8192)),
    "v2, a namespace": ("0::/", v2(".", 200000, 4096), (2, 4096)),
    "v2, throttled": (V2, v2("pod/app", "max", 8192) | {"pod/memory.high": 4096}, (None, 4096)),
    "v2, a colon and a space": ("0::/a: b", v2("a: b", 200000, 4096), (2, 4096)),
    "v1, unlimited": (V1, v1("pod/app", -1, UNLIMITED_V1), (None, None)),
    "v1, a parent": (V1, v1("pod", 150000, 4096) | v1("pod/app", -1, UNLIMITED_V1), (1.5, 4096)),
    "v1, only its own folder mounted": (V1, v1(".", 300000, 4096), (3, 4096)),
    "v1, only its parent mounted": (V1, v1(".", 300000, 8192) | v1("app", 200000, 4096), (2, 4096)),
    "v1, a hidden parent": (
        V1,
        v1(".", -1, UNLIMITED_V1) | {"memory/memory.stat": "rss 1\nhierarchical_memory_limit 4096"},
        (None, 4096),
    ),
}


@pytest.mark.parametrize(("membership", "files", "limits"), CGROUPS.values(), ids=CGROUPS)
def test_a_limit_is_the_tightest_on_the_way_to_the_root(tmp_path, membership, files, limits):
    write(tmp_path, files | {"membership": membership})
    where = (tmp_path, tmp_path / "membership")
    assert (host.cpu_quota(*where), host.memory_limit(*where)) == limits


@pytest.fixture
def fingerprint_on(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(host, "_CPU_CACHES", tmp_path)

    def fingerprint(model=1, flags="fpu avx2 fma", l2="512K", mhz=2445.4, cores=2):
        core = f"model\t\t: {model}\nmodel name\t: Some CPU\ncpu MHz\t\t: {mhz}\nflags\t\t: {flags}\n"
        cpuinfo = "\n".join(f"processor\t: {number}\n{core}" for number in range(cores))
        write(tmp_path, {"cpuinfo": cpuinfo, "index2/level": 2, "index2/type": "Unified", "index2/size": l2})
        host.describe_cpu.cache_clear()
        return host.fingerprint()

    yield fingerprint
    host.describe_cpu.cache_clear()


def test_the_fingerprint_covers_the_cpus_model_and_caches(fingerprint_on):
    assert len({fingerprint_on(**changes) for changes in [{}, {"model": 17}, {"l2": "1024K"}]}) == 3


def test_the_fingerprint_covers_the_instruction_sets_in_use(fingerprint_on, monkeypatch):
    prints = set()
    for sets in (["avx2"], ["avx2", "avxvnni"]):
        monkeypatch.setattr("engine.backends.cpu_acc.kernels.sets_in_use", lambda sets=sets: sets)
        prints.add(fingerprint_on())
    assert len(prints) == 2


def test_the_fingerprint_survives_a_new_clock_rate_microcode_or_number_of_cores(fingerprint_on):
    assert fingerprint_on() == fingerprint_on(mhz=3100, flags="fpu avx2 ibpb fma", cores=8)
