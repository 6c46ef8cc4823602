from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

settings = ConfigParser()
settings.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")

setup(
    install_requires=settings["dependencies"]["install"].strip().splitlines(),
    extras_require={name: lines.strip().splitlines() for name, lines in settings["extras"].items()},
)
