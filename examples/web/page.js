const { Tensor, download, loadTrainer } = await import(`./step.js${new URL(import.meta.url).search}`);

const EPOCHS = 20;
const BATCH = 32;
const element = (id) => document.getElementById(id);
const images = (rows) => new Tensor("float32", Float32Array.from(rows.flat()), [rows.length, 64]);
const labels = (rows) => new Tensor("int64", BigInt64Array.from(rows, BigInt), [rows.length]);

async function accuracy(trainer, X, y) {
  const { data, dims: [, classes] } = await trainer.predict(images(X));
  const isRight = (label, row) => {
    const scores = data.subarray(row * classes, (row + 1) * classes);
    return scores.indexOf(Math.max(...scores)) === label;
  };
  return y.filter(isRight).length / y.length;
}

// The plot spans losses from 0.001 to 10, on a log scale.
function drawCurve(losses, steps) {
  const height = (loss) => Math.min(240, 60 * (1 - Math.log10(loss)));
  const points = losses.map((loss, step) => `${(600 * step) / steps},${height(loss)}`);
  element("curve").setAttribute("points", points.join(" "));
}

export async function train() {
  element("result").hidden = true;
  const { X, y, testX, testY } = await (await download("digits.json")).json();
  const trainer = await loadTrainer("model");
  const losses = (window.losses = []);
  for (let epoch = 1; epoch <= EPOCHS; epoch++) {
    for (let first = 0; first < X.length; first += BATCH) {
      const batch = (rows) => rows.slice(first, first + BATCH);
      losses.push(await trainer.step(images(batch(X)), labels(batch(y))));
    }
    element("epoch").value = `${epoch} of ${EPOCHS}`;
    element("loss").value = losses.at(-1).toFixed(4);
    element("accuracy").value = `${(100 * (await accuracy(trainer, testX, testY))).toFixed(1)}%`;
    drawCurve(losses, EPOCHS * Math.ceil(X.length / BATCH));
    await new Promise((painted) => setTimeout(painted));
  }
  URL.revokeObjectURL(element("download").href);
  element("download").href = URL.createObjectURL(trainer.save());
  element("result").hidden = false;
}
