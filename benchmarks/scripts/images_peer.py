import sys
from pathlib import Path

import transformers as hf
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

data, out = sys.argv[1:]
hf.set_seed(0)
processor = AutoImageProcessor.from_pretrained(f"{data}/torch", backend="pil")


def example(path):
    pixels = processor(Image.open(path).convert("RGB"), return_tensors="pt").pixel_values[0]
    return {"pixel_values": pixels, "label": int(path.parent.name)}


train, test = ([*map(example, sorted(Path(data, x).glob("*/*.png")))] for x in ("train", "test"))
model = hf.AutoModelForImageClassification.from_pretrained(
    f"{data}/torch", num_labels=10, ignore_mismatched_sizes=True
)
# The default would also time its checkpoints.
arguments = hf.TrainingArguments(out, save_strategy="no")
trainer = hf.Trainer(model, arguments, train_dataset=train, processing_class=processor)
trainer.train()
trainer.save_model()
found = trainer.predict(test)
print((found.predictions.argmax(1) == found.label_ids).mean())
