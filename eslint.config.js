import js from "@eslint/js";

const parsesMarkup = ["innerHTML", "outerHTML", "insertAdjacentHTML"];

export default [
  js.configs.recommended,
  {
    rules: {
      // tsc knows the globals of browsers and of Node.js.
      "no-undef": "off",
      eqeqeq: "error",
      "prefer-const": ["error", { destructuring: "all" }],
      "no-restricted-properties": ["error", ...parsesMarkup.map((property) => ({ property }))],
    },
  },
];
