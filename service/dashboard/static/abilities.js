// The precisions and the tasks that the server has. No other module lists the precisions.

/** The reply to GET /tasks, which is there before any view is shown. */
export const abilities = { precisions: [], tasks: [] };

/** `word` is a precision's name, as in the summary "int8+fp16", or a dtype already. */
export const dtypeOf = (word) => abilities.precisions.find(({ name }) => name === word)?.dtype ?? word;

export const isLowered = (dtype) => abilities.precisions.some((precision) => precision.dtype === dtype);
