// Runs Perfetto's trace processor, the WebAssembly build of its web UI, as if in a browser's worker.
// node perfetto.js FOLDER < requests > replies, both in its RPC format.
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const folder = process.argv[2];
const worker = {
  console: { log: console.error, warn: console.error, error: console.error },
  location: { href: "file:///" },
  WorkerGlobalScope: class {},
  XMLHttpRequest: class {
    open(method, name) {
      this.name = path.basename(name);
    }
    send() {
      this.response = fs.readFileSync(path.join(folder, this.name));
    }
  },
  ...{ URL, TextDecoder, Uint8Array, performance, setTimeout, clearTimeout },
  crypto: require("crypto").webcrypto,
};
worker.self = worker;
vm.runInNewContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), worker);

const port = { postMessage: (reply) => process.stdout.write(Buffer.from(reply)) };
worker.onmessage({ data: port });
setImmediate(() => port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) }));
