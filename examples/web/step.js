// A client for any folder that Trainer.export_step wrote.
// Import it with a query, such as "?retry=1", for a fresh runtime after one has failed to load.
const beside = (name) => new URL(name + new URL(import.meta.url).search, import.meta.url).href;
const ort = await import(beside("ort.wasm.min.mjs"));
ort.env.wasm.wasmPaths = {
  mjs: beside("ort-wasm-simd-threaded.mjs"),
  wasm: beside("ort-wasm-simd-threaded.wasm"),
};

export const Tensor = ort.Tensor;

const TYPES = {
  F32: ["float32", Float32Array],
  I64: ["int64", BigInt64Array],
};

// A safetensors file is the length of a JSON header, that header, then the arrays' bytes.
function readSafetensors(bytes) {
  const dataStart = 8 + Number(new DataView(bytes).getBigUint64(0, true));
  const header = JSON.parse(new TextDecoder().decode(bytes.slice(8, dataStart)));
  delete header.__metadata__;
  const tensors = {};
  for (const [name, { dtype, shape, data_offsets: [from, to] }] of Object.entries(header)) {
    const [type, TypedArray] = TYPES[dtype];
    const values = new TypedArray(bytes.slice(dataStart + from, dataStart + to));
    tensors[name] = new Tensor(type, values, shape);
  }
  return tensors;
}

function writeSafetensors(tensors) {
  // The widest types come first, so that every array is aligned.
  const width = ([, { data }]) => data.BYTES_PER_ELEMENT;
  const entries = Object.entries(tensors).sort((a, b) => width(b) - width(a));
  const header = {};
  let end = 0;
  for (const [name, { type, dims, data }] of entries) {
    const dtype = Object.keys(TYPES).find((key) => TYPES[key][0] === type);
    header[name] = { dtype, shape: dims, data_offsets: [end, (end += data.byteLength)] };
  }
  const text = new TextEncoder().encode(JSON.stringify(header));
  const padding = " ".repeat(-text.length & 7);
  const length = BigUint64Array.of(BigInt(text.length + padding.length));
  return new Blob([length, text, padding, ...entries.map(([, { data }]) => data)]);
}

// Not from the browser's cache, which may hold an earlier model, or files of two.
export async function download(url) {
  const response = await fetch(url, { cache: "no-store" });
  if (!response.ok) throw new Error(`${url} gave status ${response.status}`);
  return response;
}

export async function loadTrainer(folder) {
  const bytes = async (name) => (await download(`${folder}/${name}`)).arrayBuffer();
  const protocol = await (await download(`${folder}/step.json`)).json();
  const state = readSafetensors(await bytes("state.safetensors"));
  const stepper = await ort.InferenceSession.create(await bytes("step.onnx"));
  const predictor = await ort.InferenceSession.create(await bytes("predict.onnx"));
  const [input] = protocol.inputs;

  return {
    async step(X, y) {
      const outputs = await stepper.run({ ...state, [input]: X, [protocol.target]: y });
      for (const [name, output] of Object.entries(protocol.state)) state[name] = outputs[output];
      return outputs[protocol.loss].data[0];
    },
    // A file for Trainer.load_state: the weights, the optimizer's state and the step count.
    save: () => writeSafetensors(state),
    async predict(X) {
      const feeds = predictor.inputNames.map((name) => [name, state[name] ?? X]);
      return (await predictor.run(Object.fromEntries(feeds)))[predictor.outputNames[0]];
    },
  };
}
