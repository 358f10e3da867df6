// Charges an order through the payment API.

export class ChargeError extends Error {
  /** @param {Response} response */
  constructor({ status, headers }) {
    super(`status ${status}`);
    this.isFinal = status === 400 || status === 422;
    this.waitMs = 1000 * Math.min(Number(headers.get("retry-after")) || 1, 60);
  }
}

/** @param {{id: string, cents: number}} order */
export async function charge(order) {
  const response = await fetch(`${process.env.API}/charges`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify({ order: order.id, cents: order.cents }),
    signal: AbortSignal.timeout(10_000),
  });
  await response.arrayBuffer();
  if (!response.ok) throw new ChargeError(response);
}
