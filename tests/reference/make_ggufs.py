"""Writes ggufs.tar.xz: what llama.cpp's converter makes of each of today's families.

python tests/reference/make_ggufs.py PATH/TO/llama.cpp    # needs torch and transformers
"""

import io
import json
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE.parent), sys.argv[1], f"{sys.argv[1]}/gguf-py"]
import gguf  # noqa: E402
from conversion import ModelBase, ModelType, get_model_architecture, get_model_class  # noqa: E402
from modern_families import CONVERTED, write_periodic  # noqa: E402
from mtp_layers import IN_GGUFS, with_mtp  # noqa: E402


def convert(folder, path, mtp):
    hparams = ModelBase.load_hparams(folder, False)
    kind = get_model_class(get_model_architecture(hparams, ModelType.TEXT))
    kind.no_mtp = not mtp
    # transformers' defaults would give a dense Nemotron experts. Real ones are read by their own code.
    own = json.loads((folder / "config.json").read_text()) if hparams["model_type"] == "nemotron_h" else None
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, path, hparams=own)
    # It knows only real tokenizers.
    getattr(converter, "impl", converter).set_vocab = lambda: None
    converter.write()


with tempfile.TemporaryDirectory() as scratch, tarfile.open(HERE / "ggufs.tar.xz", "w:xz") as archive:
    cases = [*((name, False) for name in CONVERTED), *((name, True) for name in IN_GGUFS)]
    for number, (name, mtp) in enumerate(cases):
        folder = write_periodic(Path(scratch, str(number)), name, *(with_mtp(name) if mtp else ()))
        convert(folder, path := Path(scratch, f"{number}.gguf"), mtp)
        info = tarfile.TarInfo(f"{name}{', mtp' * mtp}.gguf")
        info.size = path.stat().st_size
        archive.addfile(info, io.BytesIO(path.read_bytes()))
