import tomllib
from urllib.parse import urlsplit

from tests.support import ROOT


def test_the_lock_names_only_the_public_index():
    """uv writes the addresses of whatever mirror or folder it is set up to use."""
    packages = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    sources = {source for package in packages for source in package["source"].items()}
    assert sources == {("registry", "https://pypi.org/simple"), ("editable", ".")}
    files = [file for p in packages for file in (p.get("sdist"), *p.get("wheels", ())) if file]
    assert {urlsplit(file["url"]).netloc for file in files} == {"files.pythonhosted.org"}
    assert all(file["hash"].startswith("sha256:") for file in files)
