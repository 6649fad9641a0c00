import gzip
import struct

import numpy as np
import pytest

from crl_core.errors import InputError
from crlflow.api.simulation import simulate
from crlflow.data.readers.mnist import read_digits

DIGITS = np.pad(np.random.default_rng(0).integers(0, 256, (3, 20, 20), dtype=np.uint8), [(0,), (4,), (4,)])
LINES = [",".join(map(str, digit.ravel())) for digit in DIGITS]
IDX = struct.pack(">4I", 0x803, 3, 28, 28) + DIGITS.tobytes()


def text(lines):
    return "\n".join(lines).encode()


def written(folder, name, content):
    (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train-images-idx3-ubyte", IDX),
        ("train-images-idx3-ubyte.gz", IDX),
        ("bare.csv", text(LINES)),
        ("last.csv.gz", text(f"{line},{label}" for label, line in enumerate(LINES))),
        (
            "first.csv",
            text(["label" + ",1x1" * 784, *(f"{label},{line}" for label, line in enumerate(LINES))]),
        ),
        ("counted.csv", text([",".join(map(str, range(784))), *LINES])),
        ("excel.csv", text(["\ufeffMy digits", "", *(line.replace(",", ";") + ";\r" for line in LINES)])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_of_file_gives_the_same_digits(tmp_path, name, content):
    assert np.array_equal(read_digits(written(tmp_path, name, content)), DIGITS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels-idx1-ubyte", struct.pack(">2I", 0x801, 3) + bytes(3), "not the labels"),
        ("cut-idx3-ubyte", IDX[:-10], "truncated"),
        ("cut.csv", text([*LINES, LINES[0][:300]]), "line 4"),
        ("hole.csv", text([LINES[0], "NA" + LINES[1][1:]]), "line 2"),
        ("blank.csv", text([LINES[0], ",".join("0" * 784)]), "Digit 2"),
        ("short.csv", text("7" + line[1:] for line in LINES), "lit corner"),
        ("words.csv", b"gene,count\nA,B\n", "no digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_digits(written(tmp_path, name, content))


def test_the_data_sets_carry_their_truth_and_use_the_named_digits(tmp_path):
    bundled = simulate("colour-morphomnist", samples=3)
    named = simulate("colour-morphomnist", samples=3, mnist=str(written(tmp_path, "mnist", IDX)))
    assert bundled.shape == named.shape == (3, 32 * 32 * 3) and not np.allclose(bundled.X, named.X)
    assert bundled.uns["truth"]["names"] == ["thickness", "intensity", "hue"]
    assert bundled.obsm["Z"][:, 0] == pytest.approx(0.5 + bundled.obsm["U"][:, 0])
    assert simulate("pendulum", samples=2, size=16).uns["image"].tolist() == [16, 16, 3]
