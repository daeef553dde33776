"""The files of saved models: old ones, damaged ones, and those of a save that does not finish."""

import json
import os
import random
import resource
import signal
import struct

import pytest
import safetensors.torch
import torch

import random_files
import warpweld
from harness import assert_same, counted
from saved_models import KEPT, Contents, Kept, KeptWithAten, checksum, save_kept, wavy
from warpweld import _core
from warpweld.runtime import runtime

FIRST = KEPT / "format_1.ww"


def check_kept(path, device):
    loaded, model = warpweld.load(path), Kept()
    for tokens, positions in (([4, 0, 4], [0, 1, 2]), ([7, 1, 2], [5, 4, 3])):
        tokens, positions = torch.tensor(tokens), torch.tensor(positions)
        with counted():
            got = loaded(tokens.to(device), positions=positions.to(device))
        with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(model, "scale", lambda x, by, plus: x * by + plus)
            want = model(tokens, positions=positions)
        assert_same(got["logits"].cpu(), want["logits"], tolerance=4e-3)
        assert_same(got["totals"].cpu(), want["totals"], exact=True)
    assert loaded.weights["calls"].item() == 2


@pytest.mark.parametrize("path", sorted(KEPT.glob("*[0-9].ww")), ids=lambda path: path.name)
def test_a_model_of_an_earlier_release_gives_its_answers(path, device):
    check_kept(path, device)


@pytest.mark.parametrize("path", sorted(KEPT.glob("*_aten.ww")), ids=lambda path: path.name)
def test_a_model_of_an_earlier_release_makes_its_calls_of_pytorch(path, device):
    with counted(fallbacks=True):
        got, count = warpweld.load(path)(wavy(5, 2, 6).to(device))
    assert_same(got.cpu(), KeptWithAten()(wavy(5, 2, 6))[0].detach(), tolerance=1e-3)
    assert count == 6


def test_attention_operands_go_by_name_and_attributes_may_be_missing(tmp_path, device):
    contents = Contents(FIRST)
    graph = contents.json("warpweld/graph")
    graph["attention_operands"] = graph["attention_operands"][4::-1]
    (attention,) = (node for node in graph["graph"]["nodes"] if node["op"]["kind"] == "attention")
    attention["operands"] = attention["operands"][4::-1]
    attention["op"] = {"kind": "attention"}
    contents.set_json("warpweld/graph", graph)
    check_kept(contents.write(tmp_path / "model.ww"), device)


@pytest.mark.host
def test_the_checksums_are_as_the_manual_says():
    contents = Contents(FIRST)
    for name, array in contents.arrays.items():
        assert contents.metadata[f"checksum/{name}"] == checksum(array)


def refusal(path):
    with pytest.raises(warpweld.UserError) as error:
        warpweld.load(path)
    assert str(path) in str(error.value)
    return str(error.value)


@pytest.mark.host
def test_a_file_that_is_cut_short_says_so(tmp_path):
    whole, path = FIRST.read_bytes(), tmp_path / "model.ww"
    for length in (9, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert "cut short" in refusal(path)


@pytest.mark.host
def test_a_changed_bit_in_any_array_is_noticed(tmp_path):
    for name in Contents(FIRST).arrays.keys() - {"warpweld/operators"}:  # Only `explain` reads that one.
        contents = Contents(FIRST)
        array = contents.arrays[name] = bytearray(contents.arrays[name])
        array[random.Random(name).randrange(len(array))] ^= 4
        assert f'"{name}" is damaged' in refusal(contents.write(tmp_path / "model.ww"))


def test_weights_are_uploaded_and_checked_in_pieces(tmp_path, device):
    model = torch.nn.Embedding(2503, 1001, dtype=torch.float16)  # Three pieces, and half a word at the end.
    path = tmp_path / "model.ww"
    warpweld.save(torch.export.export(model, (torch.arange(4),)), path)
    weight = torch.empty_like(model.weight, device=device)

    def upload():
        place = "weight", weight.data_ptr(), weight.nbytes
        _core.ModelFile(path).upload(runtime(), weight.get_device(), 0, [place])

    upload()
    assert torch.equal(weight.cpu(), model.weight)
    contents = Contents(path)
    array = contents.arrays["weight"]
    contents.arrays["weight"] = array[2 << 20 : 4 << 20] + array[: 2 << 20] + array[4 << 20 :]
    contents.write(path)
    with pytest.raises(warpweld.UserError, match='"weight" is damaged'):
        upload()


@pytest.mark.host
def test_other_kinds_of_file_are_refused(tmp_path):
    path = tmp_path / "model.ww"
    assert "No such file" in refusal(path)
    assert "not a file" in refusal(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert "not a file" in refusal(tmp_path / "pipe")

    torch.save({"x": torch.ones(1)}, path)
    assert "does not start as one does" in refusal(path)
    safetensors.torch.save_file({"x": torch.ones(1)}, path)
    assert "holds no model" in refusal(path)

    def with_length(header):
        return struct.pack("<Q", len(header)) + header

    huge = {"x": {"dtype": "F32", "shape": [2**40, 2**40], "data_offsets": [0, 0]}}
    for data, message in [
        (b"", "does not start"),
        (struct.pack("<Q", 2**62) + b"{}", "does not start"),
        (with_length(b"{]"), "not JSON"),
        (with_length(b'{"x":' + b"[" * 100_000 + b"]" * 100_000 + b"}"), "nested"),
        (with_length(json.dumps(huge).encode()), "impossible shape"),
    ]:
        path.write_bytes(data)
        assert message in refusal(path)


@pytest.mark.host
def test_a_file_of_a_later_release_names_what_is_new(tmp_path):
    path, contents = tmp_path / "model.ww", Contents(FIRST)
    contents.metadata |= {"warpweld/format": "999", "warpweld/release": "7.1"}
    assert "needs a newer warpweld: its format is 999" in (message := refusal(contents.write(path)))
    assert "7.1" in message

    for change, name in (
        ({"op": {"kind": "fourier"}}, "fourier"),
        ({"dtype": "int3"}, "int3"),
        ({"hue": 1}, "hue"),
    ):
        contents = Contents(FIRST)
        graph = contents.json("warpweld/graph")
        graph["graph"]["nodes"][2] |= change
        contents.set_json("warpweld/graph", graph)
        assert f'"{name}", which this release does not know' in refusal(contents.write(path))

    for record in (lambda part: part, lambda part: part["calls"][0], lambda part: part["surroundings"]):
        contents = Contents(KEPT / "format_1_aten.ww")
        record(part := contents.json("warpweld/python"))["hue"] = 1
        contents.set_json("warpweld/python", part)
        assert 'newer warpweld: it has "hue"' in refusal(contents.write(path))


@pytest.mark.host
def test_random_damage_is_refused_or_harmless(request):
    for seed in range(3000 if request.config.getoption("thorough") else 300):
        assert not random_files.run(str(seed), None)[1]


@pytest.mark.host
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("is_killed", [True, False], ids=["killed", "disk full"])
def test_a_save_that_stops_halfway_leaves_the_old_file_whole(tmp_path, is_killed):
    path = tmp_path / "model.ww"
    program = torch.export.export(torch.nn.Embedding(1024, 1024), (torch.arange(4),))
    warpweld.save(program, path)
    old = path.read_bytes()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_killed else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) // 2,) * 2)
            warpweld.save(program, path, arch="sm_80")
        except warpweld.UserError as error:
            os._exit(3 if "File too large" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == (-signal.SIGXFSZ if is_killed else 3)
    assert path.read_bytes() == old
    assert len(list(tmp_path.iterdir())) == 1 + is_killed


@pytest.mark.host
def test_a_loaded_model_outlives_its_files_replacement(tmp_path):
    path, link = tmp_path / "model.ww", tmp_path / "link.ww"
    save_kept(path)
    path.chmod(0o640)
    link.symlink_to(path)
    loaded = warpweld.load(link)
    warpweld.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), link)
    assert_same(loaded.weights["head.weight"], Kept().head.weight.detach(), exact=True)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert not warpweld.load(path).weights
