"""A tower in llama.cpp's mmproj file against the checkpoint that it was converted from."""

import tarfile
from dataclasses import asdict, replace

import numpy as np
import pytest
from vision_models import CASES, IN_GGUFS, REFERENCES, write_vision_model
from weights.test_gguf_families import leaves

from spurdog.core.errors import ModelError
from spurdog.weights.checkpoint import Checkpoint
from spurdog.weights.gguf.files import mmproj_files
from spurdog.weights.gguf.header import Header, read_files
from spurdog.weights.tower import checkpoint_tower, gguf_tower


@pytest.fixture(scope="module")
def mmprojs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mmproj")
    with tarfile.open(REFERENCES / "mmproj.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def towers(mmprojs, folder, name, change=lambda header: header):
    checkpoint = Checkpoint(write_vision_model(folder, name, periodic=True))
    section = CASES[name][0]["text_config"].get("rope_parameters", {}).get("mrope_section", [])
    text = Header("text", {"general.architecture": "any", "any.rope.dimension_sections": [*section, 0]}, {})
    ours = gguf_tower(change(read_files([mmprojs / f"{name}.gguf"])), text, checkpoint.spec)
    return ours, checkpoint_tower(folder, checkpoint.spec, checkpoint.tensors)


def assert_same(ours, theirs):
    # A GGUF doesn't say which token pads, and real models have 0.
    head = theirs.reader.spec.head
    spec = replace(theirs.reader.spec, head=replace(head, inputs=replace(head.inputs, pad_token=0)))
    assert leaves(asdict(ours.reader.spec)) == leaves(asdict(spec))
    for tensor in spec.tensors:
        np.testing.assert_allclose(
            ours.reader.read(tensor), theirs.reader.read(tensor), rtol=1e-6, err_msg=tensor.name
        )
    assert ours.processor["image_std"] == pytest.approx(theirs.processor["image_std"])


@pytest.mark.parametrize("name", IN_GGUFS)
def test_an_mmproj_has_its_checkpoints_spec_and_weights(mmprojs, tmp_path, name):
    assert_same(*towers(mmprojs, tmp_path, name))


def test_so_has_one_from_the_converters_that_swapped_up_and_down(mmprojs, tmp_path):
    def swap(header):
        names = (
            name.replace("_up", "_@").replace("_down", "_up").replace("_@", "_down")
            for name in header.tensors
        )
        return replace(header, tensors=dict(zip(names, header.tensors.values(), strict=True)))

    assert_same(*towers(mmprojs, tmp_path, "gemma3", swap))


def test_another_models_is_passed_over_and_an_unknown_kind_is_named(mmprojs, tmp_path):
    def setting(key, value):
        return lambda header: replace(header, fields=header.fields | {key: value})

    assert towers(mmprojs, tmp_path, "gemma3", setting("clip.vision.projection_dim", 64))[0] is None
    with pytest.raises(ModelError, match="projector type 'pixtral'"):
        towers(mmprojs, tmp_path, "gemma3", setting("clip.projector_type", "pixtral"))


def test_the_nearest_name_comes_first_and_then_the_best_format():
    names = [
        "mmproj-BF16.gguf",
        "mmproj-gemma-3-4b-it-Q8_0.gguf",
        "mmproj-F16.gguf",
        "gemma-3-4b-it-F16.gguf",
    ]
    assert mmproj_files("gemma-3-4b-it-Q4_K_M.gguf", names) == [names[1], names[2], names[0]]
