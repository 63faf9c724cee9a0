"""A fastrec model under Lightning, then served and saved as a Recommender."""

import lightning
import torch

import fastrec
from fastrec.data import Batches, simulate_shop
from fastrec.models import RepeatNet


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, number):
        return self.model.loss(batch)

    def transfer_batch_to_device(self, batch, device, loader):
        return batch.to(device)  # which leaves the offsets on the CPU

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


train, test = simulate_shop(sessions=1500, items=200).split_by_time("7d")
options = {"width": 32}
model = RepeatNet(len(train.vocabulary), **options)
batches = Batches(train, 256, window=model.window, seed=0)
trainer = lightning.Trainer(max_epochs=2, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(Module(model), torch.utils.data.DataLoader(batches, batch_size=None, shuffle=True))

rec = fastrec.Recommender("repeatnet", options, model, train.vocabulary, train.item_counts())
rec.save("lightning.fastrec")
print("hit rate", fastrec.load("lightning.fastrec").evaluate(test)["recall@20"])
