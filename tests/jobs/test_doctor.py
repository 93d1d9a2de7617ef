import wtv
from wtv.jobs import doctor


def checks():
    return wtv.doctor().table.set_index("check")


def test_it_names_what_is_missing(monkeypatch, tmp_path):
    installed = doctor._installed
    absent = {"peft", "triton"}
    monkeypatch.setattr(doctor, "_installed", lambda names: installed(set(names) - absent))
    monkeypatch.setattr(doctor, "DRIVER", "no-such-driver.so")
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    found = checks().loc[["NVIDIA driver", "triton", "C compiler", "adapters"]]
    assert not found["ok"].any()
    words = ("no NVIDIA driver", "not installed", "no-compiler", "pip install peft")
    assert all(word in detail for word, detail in zip(words, found["detail"], strict=True))


def test_a_compiler_needs_pythons_headers(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "sh")
    monkeypatch.setattr(doctor.sysconfig, "get_path", lambda _: str(tmp_path))
    assert "lacks" in doctor._compiler().detail
    (tmp_path / "Python.h").touch()
    assert doctor._compiler().ok
