"""Every setting, validated once. The defaults are the EAR paper's; docs/settings.md says which are ours."""

from georeason.settings.cells import PARAMETERS_CELL, notebook_settings
from georeason.settings.combined import Settings
from georeason.settings.configs import DEMO, RANDOM
from georeason.settings.loading import ABLATION_TABLES, backbone_names, load_settings, project_root
from georeason.settings.remotezero import SEGMENTER

__all__ = [
    "ABLATION_TABLES",
    "DEMO",
    "PARAMETERS_CELL",
    "RANDOM",
    "SEGMENTER",
    "Settings",
    "backbone_names",
    "load_settings",
    "notebook_settings",
    "project_root",
]
