// Computes -1/sqrt(x) on an nndriver service, with nothing but stubs generated from protos/.
// Usage: node client.js ADDRESS NUMBER...
import { once } from "node:events";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const definition = protoLoader.loadSync("nndriver/v1/driver.proto", {
  includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))],
  defaults: true,
});
const { Driver } = grpc.loadPackageDefinition(definition).nndriver.v1;

const [address, ...numbers] = process.argv.slice(2);
if (numbers.length === 0) {
  console.error("usage: node client.js ADDRESS NUMBER...");
  process.exit(2);
}

// A dimension of 0 is unknown, so the model takes a vector of any length.
const vector = (lifetime) => ({ type: "TENSOR_FLOAT32", dimensions: [0], lifetime });
const model = {
  operationList: {
    main: {
      operands: ["SUBGRAPH_INPUT", "TEMPORARY_VARIABLE", "SUBGRAPH_OUTPUT"].map(vector),
      operations: [
        { type: "RSQRT", inputs: [0], outputs: [1] },
        { type: "NEG", inputs: [1], outputs: [2] },
      ],
      inputs: [0],
      outputs: [2],
    },
  },
};

const driver = new Driver(address, grpc.credentials.createInsecure());
const call = (method, request) => promisify(driver[method]).call(driver, request);

// The service keeps this client's models for as long as this call stays open.
const sessionCall = driver.OpenSession({});
try {
  const [{ session }] = await once(sessionCall, "data");
  const { handle, placement } = await call("Prepare", { session, model });
  console.log(`placement: ${placement.join(" ")}`);

  const data = Buffer.from(Float32Array.from(numbers).buffer);
  const input = { dtype: "float32", shape: [numbers.length], data };
  const { outputs } = await call("Execute", { handle, inputs: [input] });
  // Copied, because a Float32Array needs aligned bytes.
  const result = new Float32Array(Uint8Array.from(outputs[0].data).buffer);
  console.log(`result: ${result.join(" ")}`);
} catch (error) {
  const [status = "DEVICE_UNAVAILABLE"] = error.metadata?.get("nndriver-status") ?? [];
  console.error(`${status}: ${error.details ?? error.message}`);
  process.exitCode = 1;
} finally {
  sessionCall.on("error", () => {}).cancel(); // Cancelling a call reports an error.
  driver.close();
}
