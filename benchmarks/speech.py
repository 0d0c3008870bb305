"""Speech models, as a speed-up over their peers, with their size and error.

The sound is spoken by a Piper voice. Networks are built on some sentences, and timed and checked on another.
"""

import argparse
import json
import shutil
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import peers
import zoo
from timing import Runner, describe_machine, interleaved_ms

import engine

Feed = dict[str, Any]

VOICES = {
    "piper-ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "piper-john": "en/en_US/john/medium/en_US-john-medium.onnx",
    "piper-cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}
PHONEMES = [
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ.",  # noqa: RUF001
    "plˈiːz kˈɔːl miː bˈæk təmˈɑːɹoʊ.",  # noqa: RUF001
    "ɪt wʌz ɐ bɹˈaɪt kˈoʊld dˈeɪ.",  # noqa: RUF001
    "ðə nˈɛkst tɹˈeɪn lˈiːvz fɹʌm plˈætfɔːɹm sˈɛvən æt nˈuːn.",  # noqa: RUF001
]
VOICE_RATE, RATE = 22050, 16000
OPTIONS = {"fp16": engine.Options(reduce_fp32_to_fp16=True), "int8": engine.Options(reduce_fp32_to_int8=True)}


def downloaded(voice: str, suffix: str = "") -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("rhasspy/piper-voices", VOICES[voice] + suffix))


def sentences(voice: str) -> list[Feed]:
    """Without noise, so that every run of a sentence has one length."""
    table = json.loads(downloaded(voice, ".json").read_text())["phoneme_id_map"]
    spelt = (
        [number for sign in f"^{'_'.join(f' {line} ').strip()}$" for number in table[sign]]
        for line in PHONEMES
    )
    return [
        {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}
        for ids in spelt
    ]


@cache
def sounds(rate: int) -> list[Any]:
    speak = peers.onnx_runtime(downloaded("piper-ljspeech"), 1)
    waves = (np.ravel(speak(feed)) for feed in sentences("piper-ljspeech"))  # type: ignore[call-overload]
    return [
        np.float32(np.interp(np.arange(0, len(wave), VOICE_RATE / rate), np.arange(len(wave)), wave))[None]
        for wave in waves
    ]


def chunks(model: Path) -> list[Feed]:
    """Silero's requests at both of its rates, each with the state that the one before left."""
    detect, feeds = peers.onnx_runtime(model, 1), []
    for rate, sound in ((RATE // 2, 0), (RATE, 1), (RATE, 3)):
        wave, state, step = sounds(rate)[sound], np.zeros((2, 1, 128), np.float32), rate * 32 // 1000
        for start in range(0, wave.shape[1] - 2 * step, step):
            feeds.append(
                {"input": wave[:, start : start + step * 9 // 8].copy(), "state": state, "sr": np.array(rate)}
            )
            state = detect(feeds[-1])[1]  # type: ignore[index]
    return feeds


def spectrograms() -> list[Feed]:
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor()
    return [
        {"x": extract(wave[0], sampling_rate=RATE, return_tensors="np").input_features}
        for wave in sounds(RATE)
    ]


def waves() -> list[Feed]:
    return [{"x": (wave - wave.mean()) / wave.std()} for wave in sounds(RATE)]


def exported(name: str, feed: Feed) -> Path:
    if not (path := zoo.FOLDER / f"{name}.onnx").exists():
        import torch
        import transformers

        if name == "whisper":
            model, axes = (
                transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder,
                {0: "batch"},
            )
        else:
            model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
            axes = {0: "batch", 1: "samples"}
        zoo.FOLDER.mkdir(exist_ok=True)
        unfinished = path.with_suffix(".partial")
        given = (torch.from_numpy(feed["x"]),)
        torch.onnx.export(
            model.eval(), given, unfinished, input_names=["x"], dynamic_axes={"x": axes}, dynamo=False
        )
        unfinished.replace(path)
    return path


def model_and_feeds(name: str) -> tuple[Path, list[Feed], list[Feed]]:
    """With its samples, and other requests."""
    if name.endswith(".onnx"):
        feeds = chunks(Path(name))
        return Path(name), feeds[:-64], feeds[-64:]
    feeds = sentences(name) if name in VOICES else spectrograms() if name == "whisper" else waves()
    return downloaded(name) if name in VOICES else exported(name, feeds[0]), feeds[:-1], feeds[-1:]


def built(model: Path, precision: str, samples: list[Feed], threads: int) -> engine.Network:
    """Kept until the engine changes."""
    parent = zoo.FOLDER / "speech" / f"{model.stem}-{precision}"
    if not (folder := parent / engine.fingerprint()[:16]).exists():
        shutil.rmtree(parent, ignore_errors=True)
        engine.optimize(model.read_bytes(), OPTIONS[precision], samples, threads=threads).save(folder)
    return engine.load(folder, threads=threads)


def rivals(name: str, precision: str) -> Mapping[str, Callable[[Path, int], Runner]]:
    if precision == "int8":
        return {"quantize_dynamic": peers.onnx_runtime_int8_products}
    is_encoder = name in ("whisper", "wav2vec2")
    return {"ONNX Runtime": peers.onnx_runtime} | ({"OpenVINO": peers.openvino} if is_encoder else {})


def error(network: engine.Network, exact: Runner, feeds: list[Feed]) -> float:
    """Of the first output."""
    got = np.concatenate([next(iter(network.run(feed).values())).ravel() for feed in feeds])
    wanted = np.concatenate([exact(feed)[0].ravel() for feed in feeds])  # type: ignore[index]
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=[*VOICES, "whisper", "wav2vec2"], help="Or silero_vad.onnx."
    )
    parser.add_argument("--precisions", nargs="+", default=["fp16"], choices=OPTIONS)
    parser.add_argument("--threads", type=int, default=engine.default_threads())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--prepare", action="store_true", help="Only build the networks.")
    arguments = parser.parse_args()
    threads = arguments.threads
    print(describe_machine(threads), end="\n\n")
    print(
        "| Model | Precision | Faster peer | Its ms | Speed-up | Size | Error | Partitions |\n"
        + "|---" * 8
        + "|"
    )
    for name in arguments.models:
        model, samples, feeds = model_and_feeds(name)
        for precision in arguments.precisions:
            network = built(model, precision, samples, threads)
            if arguments.prepare:
                continue
            runners = {peer: load(model, threads) for peer, load in rivals(name, precision).items()}
            ms = interleaved_ms({**runners, "ours": network.run}, feeds, arguments.rounds)
            peer, summary = min(runners, key=ms.__getitem__), network.summary
            print(
                f"| {Path(name).stem} | {precision} | {peer} | {ms[peer]:.3g} | {ms[peer] / ms['ours']:.2f}x "
                f"| {summary.weight_bytes_after / summary.weight_bytes_before:.2f} "
                f"| {error(network, peers.onnx_runtime(model, threads), feeds):.2g} | {summary.partitions} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
