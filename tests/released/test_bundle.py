"""A bundle as commit db2cb5b exported it: its kernels' assembly, its launcher and its manifest, served by today's code.

Nothing here may use the package to write it.
"""

import hashlib
import json
import platform
import re
import subprocess

import pytest
import released_cases as cases
import torch

import tilewright as tw

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="its kernels are for x86-64")


def digest(content):
    return hashlib.sha256(content).hexdigest()[:32]


@pytest.fixture(scope="module")
def bundle(unpacked, tmp_path_factory):
    stored, folder = json.loads(unpacked("bundle.json")), tmp_path_factory.mktemp("bundle")
    manifest, scratch = stored["manifest"], tmp_path_factory.mktemp("sources")

    def library(name, *arguments):
        """A library's name ends in the hash of its bytes."""
        subprocess.run(["cc", "-shared", *arguments, "-o", "library.so"], cwd=scratch, check=True)
        content = (scratch / "library.so").read_bytes()
        path = folder / f"{name.rpartition('-')[0]}-{digest(content)}.so"
        path.write_bytes(content)
        return path

    for name, source in stored["launcher"].items():
        (scratch / name).write_text(source)
    subprocess.run(["cc", "-c", "-O2", "-fPIC", "-fopenmp", *stored["launcher"]], cwd=scratch, check=True)
    name = manifest["kernels"][0]["launcher"]
    objects = [source.replace(".c", ".o") for source in stored["launcher"]]
    launcher = library(name, "-pthread", f"-Wl,-soname,libtilewright-{name.rpartition('-')[0]}.so", *objects)
    for entry in manifest["kernels"]:
        entry["launcher"] = launcher.name
        for binary in entry["binaries"]:
            # GNU's assembler spells debugging information otherwise than LLVM's.
            (scratch / "kernel.s").write_text(re.sub(r"\t\.(file|loc)\t.*", "", stored["kernels"][binary["library"]]))
            binary["library"] = library(binary["library"], "-nostdlib", "kernel.s", launcher).name
            binary["timing"] = [1e-6, 1e-3]  # so that a model leaves no step to torch
        del entry["checksum"]
        entry["checksum"] = digest(json.dumps(entry, sort_keys=True).encode())
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def test_it_serves_every_family(bundle, operators, assert_serves, monkeypatch):
    monkeypatch.setenv("CC", "no compiler")
    for name, (op, _, _) in operators.items():
        if op.family != "scheduled":
            assert_serves(tw.load(op, bundle=bundle), name)


def test_a_whole_model_is_right_and_is_told_to_tune_again(bundle, monkeypatch):
    """Its kernels are for one size of image, and images' sizes are left to run time. Its linear layers still fit."""
    monkeypatch.setenv("CC", "no compiler")
    model = cases.Model()
    fast = tw.compile(model, bundle=bundle)
    with pytest.warns(match="tuned for height=8, width=8.*tune the model again"):
        torch.testing.assert_close(fast(cases.IMAGE), model(cases.IMAGE), atol=1e-4, rtol=0)
    assert [step.operator.partition("(")[0] for step in tw.explain(fast).tuned] == ["linear"] * 3
