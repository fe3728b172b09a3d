import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import soxr
from PIL import Image
from support.needs import ROOT, corpus, corpus_cases, package

MOBILENET = "mobilenet_v1_025_128_uint8.tflite"


def run(example, model, *arguments):
    """The exit status, and what the example said of each file on each of its outputs."""
    command = [sys.executable, ROOT / "examples" / example, corpus("models", model), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    said = (
        dict(re.findall(r"^/.*?([^/]+?): (.*)", text, re.M)) for text in (done.stdout, done.stderr)
    )
    return done.returncode, *said


def test_voice_activity_finds_speech_in_any_wav_file(tmp_path):
    clips = [corpus("raw", f"{name}_1000ms.wav") for name in ("yes", "no", "silence", "noise")]
    samples, rate = soundfile.read(clips[0])
    studio = soxr.resample(np.stack([samples, samples], axis=1), rate, 44100)
    soundfile.write(tmp_path / "studio.wav", studio, 44100, "FLOAT")
    soundfile.write(tmp_path / "empty.wav", [], rate)
    (tmp_path / "junk.wav").write_text("not audio")
    others = [tmp_path / f"{name}.wav" for name in ("junk", "studio", "absent", "empty")]

    status, found, errors = run("voice_activity.py", "silero_vad.onnx", *others, *clips * 20)
    assert (status, list(errors)) == (1, ["junk.wav", "absent.wav"])
    assert found["studio.wav"].split("-")[0] == found["yes_1000ms.wav"].split("-")[0]
    for name, text in found.items():
        speech = name.startswith(("yes", "no_", "studio"))
        assert re.fullmatch(r"0\.\d\d-[01]\.\d\d s" if speech else "no speech", text), name
    assert len(found) == 6


def test_images_are_classified_whatever_their_encoding(tmp_path):
    photo = corpus("raw", "parrot.jpg")
    with Image.open(photo) as parrot:
        parrot.convert("RGBA").save(tmp_path / "alpha.png")
        turned = Image.Exif()
        turned[0x0112] = 3
        parrot.rotate(180).save(tmp_path / "turned.png", exif=turned)
    (tmp_path / "junk.jpg").write_text("not an image")

    model, labels = MOBILENET, corpus("raw", "imagenet_labels.txt")
    files = [photo, *sorted(tmp_path.iterdir())]
    status, found, errors = run("classify_images.py", model, "--labels", labels, *files)
    assert (status, list(errors)) == (1, ["junk.jpg"])
    assert found["parrot.jpg"] == found["alpha.png"] == found["turned.png"]
    assert found["parrot.jpg"].startswith("macaw")


@pytest.mark.parametrize("model", ["resnet8_int8.tflite", "resnet8_float.tflite", "mnist.onnx"])
def test_images_suit_the_models_type_and_layout(tmp_path, model):
    expected = {}
    for i, ((image,), _, label) in enumerate(corpus_cases(model)[:4]):
        pixels = image.squeeze().astype(float) + (128 if image.dtype == np.int8 else 0)
        white = 255 if pixels.max() > 1 else 1
        Image.fromarray(np.uint8(np.rint(pixels * 255 / white))).save(tmp_path / f"{i}.png")
        expected[f"{i}.png"] = f"class {label}"
    files = sorted(tmp_path.iterdir())
    status, found, _ = run("classify_images.py", model, "--range", "0", str(white), *files)
    assert (status, {name: text.split(" (")[0] for name, text in found.items()}) == (0, expected)


def test_live_video_goes_to_both_models_and_ends_with_the_table(tmp_path):
    av = package("av")
    cases = corpus_cases("blazeface_fp16.tflite")
    ((face,), *_) = max(cases, key=lambda case: case[1][1].max())
    with Image.open(corpus("raw", "parrot.jpg")) as parrot:
        scenes = parrot.convert("RGB"), Image.fromarray(np.uint8(np.rint((face[0] + 1) * 127.5)))
    with av.open(video := tmp_path / "video.mkv", "w") as file:
        stream = file.add_stream("ffv1", 25, width=256, height=256, pix_fmt="yuv444p")
        for scene in scenes:
            for _ in range(25):
                file.mux(stream.encode(av.VideoFrame.from_image(scene.resize((256, 256)))))
        file.mux(stream.encode())

    models = [corpus("models", name) for name in ("blazeface_fp16.tflite", MOBILENET)]
    files = [*models, corpus("raw", "imagenet_labels.txt"), video]
    command = [sys.executable, ROOT / "examples" / "live_video.py", *files, "--speed=10"]
    printed = subprocess.check_output(command, text=True)
    shown = {float(time): said for time, said in re.findall(r"(?m)^(\S+) s, .* old: (.*)", printed)}
    assert list(shown) == sorted(shown) and min(shown) < 1 and max(shown) == 1.96
    for time, said in shown.items():
        assert re.fullmatch("no face; macaw" if time < 1 else r"a face at \(0.+\); .+", said)
    dropped = re.search(r"(?:(\d+) dropped|s), the bottleneck was .*\n$", printed)[1]
    assert len(shown) + int(dropped or 0) == 50
    for stage in "picture", "detector", "classifier", "face.best_face", "scene.label":
        assert re.search(rf"(?m)^{stage} +{len(shown)} +0 ", printed)
