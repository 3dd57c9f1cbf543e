// Evaluates flags with the stock provider. Arguments: a worker's URL, and [[type, flag, default, context]] as JSON.
import { createRequire } from "node:module";

// The provider's ES build is not marked as one, which an older Node cannot load.
const require = createRequire(import.meta.url);
const { OpenFeature } = require("@openfeature/server-sdk");
const { OFREPProvider } = require("@openfeature/ofrep-provider");

const [baseUrl, calls] = process.argv.slice(2);
await OpenFeature.setProviderAndWait(new OFREPProvider({ baseUrl }));
const client = OpenFeature.getClient();
const answers = [];
for (const [type, ...rest] of JSON.parse(calls)) {
  answers.push(await client[`get${type}Details`](...rest));
}
console.log(JSON.stringify(answers));
