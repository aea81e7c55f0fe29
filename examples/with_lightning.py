"""LAYERWATCH_SERVER=local python examples/with_lightning.py"""

import digits
import lightning
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from layerwatch.integrations.lightning import LayerwatchCallback


class Classifier(lightning.LightningModule):
    def __init__(self, lr=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.network = digits.network()

    def training_step(self, batch):
        loss = cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val/loss", cross_entropy(self.network(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


training, validation = digits.datasets()
callback = LayerwatchCallback(name="lightning", project="examples")
trainer = lightning.Trainer(
    max_epochs=digits.epochs(), callbacks=[callback], logger=False, enable_checkpointing=False
)
trainer.fit(Classifier(), DataLoader(training, 64, shuffle=True), DataLoader(validation, 128))
print(f"run {callback.run.id}")
