import pytest

from deltafin_pipe.tools.doctor.mac import check_spotlight, check_wired_limit

GIB = 2**30


@pytest.mark.parametrize(
    ("release", "limit", "model", "status"),
    [
        ("26.1", 96, 1500, "warn"),
        ("26.1", 96, 3, "ok"),
        ("26.1", 107, 1500, "ok"),  # macOS's own limit: a higher one would hardly add to the budget
        ("26.1", 112, 1500, "ok"),
        ("26.1", 127, 3, "fail"),
        ("14.6", 112, 3, "warn"),
    ],
)
def test_wired_limit(monkeypatch, release, limit, model, status):
    monkeypatch.setattr("platform.mac_ver", lambda: (release, ("", "", ""), "arm64"))
    found = check_wired_limit(limit * GIB, 128 * GIB, model * GIB, wired=4 * GIB)
    assert found.status == status
    if status != "ok":
        assert ("macOS 15" if release == "14.6" else "wired_limit_mb=114688") in found.remedy


@pytest.mark.parametrize(
    ("answer", "folder", "status"),
    [
        ("Indexing enabled.", "experts", "warn"),
        ("Indexing enabled.", "deltafin-pipe.noindex", "ok"),
        ("Indexing and searching disabled.", "experts", "ok"),
        (None, "experts", "warn"),
    ],
)
def test_spotlight(tmp_path, monkeypatch, answer, folder, status):
    if answer:
        (tmp_path / "mdutil").write_text(f"#!/bin/sh\necho '{answer}'\n")
        (tmp_path / "mdutil").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert check_spotlight(tmp_path, [f"/Volumes/a/{folder}/L1-E0.bin"]).status == status
