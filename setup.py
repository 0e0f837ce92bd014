"Package metadata lives in settings.ini; pyproject.toml holds the name and the tools' settings."
from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read(Path(__file__).with_name('settings.ini'), encoding='utf-8')
cfg = parser['DEFAULT']

setup(version=cfg['version'], description=cfg['description'], license_expression=cfg['license'], keywords=cfg['keywords'].split(),
      python_requires=f">={cfg['min_python']}", install_requires=cfg['requirements'].split(),
      extras_require={extra: cfg[f'{extra}_requirements'].split() for extra in ('onnx', 'dev', 'bench')},
      packages=find_packages(include=['fastamp*']), package_data={'fastamp': ['py.typed']})
