import os
from pathlib import Path

import knobs
import lightning
import torch
from knobs import KNOBS
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(knobs.rows(KNOBS["stream"])[knobs.RANK :: knobs.RANKS])


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = knobs.Model()

    def training_step(self, batch):
        knobs.note_samples(batch)
        knobs.stop_at(self.global_step + 1)
        loss = knobs.spoiled(self.model(batch)["loss"], self.global_step + 1)
        self.log("mean_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        knobs.evaluate_slowly()
        self.log("val_loss", self.model(batch)["loss"], sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=KNOBS.get("lr", 0.01))
        if KNOBS.get("plateau"):
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": KNOBS["plateau"]}}
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, KNOBS.get("period", 100))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


folder = os.environ.get("FOLDER", KNOBS.get("folder", knobs.RUN / "model"))
trainer = lightning.Trainer(
    devices=KNOBS.get("devices", knobs.RANKS),
    max_steps=knobs.STEPS,
    callbacks=[ModelCheckpoint(None if KNOBS.get("logs") else folder, **KNOBS.get("saver", {}))],
    logger=KNOBS.get("logs", False),
    default_root_dir=knobs.RUN,
    enable_progress_bar=False,
    enable_model_summary=False,
    num_sanity_val_steps=0,
    **KNOBS.get("arguments", {}),
)
module, rows = Module(), knobs.rows(KNOBS.get("rows", 20))
loading = {"batch_size": 2, **({} if "stream" in KNOBS else {"shuffle": True}), **KNOBS.get("loader", {})}
if loading.get("generator"):
    loading["generator"] = torch.Generator().manual_seed(1)
trainer.fit(
    module,
    DataLoader(Stream() if "stream" in KNOBS else rows, **loading),
    DataLoader(rows[: KNOBS.get("eval_rows", 2)]),
)
print("best", Path(trainer.checkpoint_callback.best_model_path).name)
