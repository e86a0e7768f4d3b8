"""The bundles that `./dev test --platforms` has made, unpacked as a user would."""

import shlex
from types import SimpleNamespace

import pytest

from tools.driver import emulators, packages, targets, tiny_model
from tools.driver.platform_tests import DIST


def unpack(target, folders):
    [archive] = [file for file in DIST.glob(f"*-{target.platform}.*") if file.suffix != ".json"]
    (folder := folders.mktemp(target.name) / "мои программы 模型 🦙").mkdir()
    root = packages.unpack(archive, folder)

    def under(*launcher, program=root / target.program):
        """A script that stands for the program."""
        script = folders.mktemp("launcher") / "warploom"
        command = shlex.join([*launcher, str(program)])
        script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        script.chmod(0o755)
        return script

    launcher = emulators.launcher(target)
    return SimpleNamespace(
        archive=archive, root=root, launcher=launcher, under=under, program=under(*launcher)
    )


@pytest.fixture(scope="session")
def linux(tmp_path_factory):
    return unpack(targets.NATIVE, tmp_path_factory)


@pytest.fixture(scope="session")
def windows(tmp_path_factory):
    return unpack(targets.WINDOWS, tmp_path_factory)


@pytest.fixture(scope="session")
def arm64(tmp_path_factory):
    return unpack(targets.ARM64, tmp_path_factory)


@pytest.fixture(scope="session")
def letters(tmp_path_factory):
    """A tiny model that answers in letters."""
    return tiny_model.write(tmp_path_factory.mktemp("letters") / "модель 模型 🦙")
