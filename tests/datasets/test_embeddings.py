"""`warpbook embed`, on a small encoder with random weights."""

import sysconfig

import numpy as np
import pytest
from typer.testing import CliRunner

from warpbook.cli import app
from warpbook.datasets.embeddings import file_lines, package_lines

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ant", "bee", "cow"]


@pytest.fixture
def encoder(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    transformers.set_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    network = transformers.BertModel(transformers.BertConfig(vocab_size=len(WORDS), **sizes)).eval()
    network.save_pretrained("encoder")
    (tmp_path / "encoder/vocab.txt").write_text("\n".join(WORDS))
    return network


def embed(*options):
    return CliRunner().invoke(app, ["embed", "x.npy", "--model", "encoder", *options])


def test_each_line_is_the_mean_of_its_own_tokens(encoder, device, tmp_path):
    import torch

    (tmp_path / "lines.txt").write_text("ant bee cow ant\n\ncow\n")
    assert embed("--text", "lines.txt", "--tokens", "5", "--device", device).exit_code == 0
    with torch.no_grad():
        means = [encoder(torch.tensor([ids]))[0][0].mean(0) for ids in ([2, 5, 6, 7, 3], [2, 3], [2, 7, 3])]
    np.testing.assert_allclose(np.load("x.npy"), [mean / mean.norm() for mean in means], atol=3e-3)


def test_lines_are_read_to_the_models_length_and_the_cut_ones_are_counted(encoder, tmp_path):
    lines = ["ant " * words + end for words in (100, 600) for end in ("bee", "cow")]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    assert "2 of the lines were too long" in embed("--text", "lines.txt").output
    x = np.load("x.npy")
    assert np.abs(x[0] - x[1]).max() > 1e-3 and np.allclose(x[2], x[3], atol=1e-3)
    assert "--overwrite" in embed("--text", "lines.txt", "--rows", "1").output and len(np.load("x.npy")) == 4
    assert "reads at most 512" in embed("--text", "lines.txt", "--tokens", "513", "--overwrite").output
    assert embed("--text", "lines.txt", "--rows", "1", "--overwrite").exit_code == 0 and len(np.load("x.npy")) == 1


@pytest.mark.parametrize(("content", "cause"), [(b"", "no lines"), ("ant".encode("utf-16"), "utf-8")])
def test_unusable_text_is_refused(encoder, tmp_path, content, cause):
    (tmp_path / "lines.txt").write_bytes(content)
    result = embed("--text", "lines.txt")
    assert result.exit_code == 2 and cause in result.output and not (tmp_path / "x.npy").exists()


def test_a_model_without_a_fast_tokenizer_is_refused(encoder, tmp_path):
    (tmp_path / "encoder/tokenizer_config.json").write_text('{"tokenizer_class": "ByT5Tokenizer"}')
    (tmp_path / "lines.txt").write_text("ant")
    result = embed("--text", "lines.txt")
    assert result.exit_code == 2 and "no fast tokenizer" in result.output


def test_a_file_from_windows_has_the_same_lines(tmp_path):
    (file := tmp_path / "lines.txt").write_bytes("\ufeffant\r\n\r\nb\u2028ee".encode())
    assert file_lines(file, None) == ["ant", "", "b\u2028ee"] and file_lines(file, 1) == ["ant"]


def test_the_packages_give_their_distinct_lines_of_words(tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_paths", lambda: {"purelib": tmp_path})
    (tmp_path / "a.py").write_text("x = 1\n  # One two three four five\n")
    (tmp_path / "b.md").write_text("one, two, three, four, five!\nsix seven eight nine ten")
    (tmp_path / "c.so").write_text("these words are not text at all")
    assert sorted(package_lines(None)) == ["one, two, three, four, five!", "six seven eight nine ten"]
    assert len(package_lines(1)) == 1
