"""The models. A new one is one module, and one entry in AnyModel."""

from typing import Annotated

from pydantic import Field

from mixres_trainer.models.arrn import ARRNSettings
from mixres_trainer.models.audionet import AudioNetSettings
from mixres_trainer.models.cnn import CNNSettings
from mixres_trainer.models.resnet import ResNetSettings
from mixres_trainer.models.vit import ViTSettings

AnyModel = Annotated[
    CNNSettings | ResNetSettings | AudioNetSettings | ViTSettings | ARRNSettings, Field(discriminator="name")
]
