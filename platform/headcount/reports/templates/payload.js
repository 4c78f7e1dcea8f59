// Decodes the payloads that reports/payload.py encodes.

const NEWLINE = 10;

export function decodePayload(base64) {
  const bytes = globalThis.fflate.unzlibSync(globalThis.fflate.strToU8(atob(base64), true));
  const headerLength = bytes.indexOf(NEWLINE);
  const planes = bytes.subarray(headerLength + 1);
  const header = new TextDecoder().decode(bytes.subarray(0, headerLength));
  return JSON.parse(header, (_key, value) => (value?.$column ? decodeColumn(planes, value.$column) : value));
}

function decodeColumn(planes, [offset, length, planeCount, base, step, decimals, isDeltaEncoded, origin]) {
  let total = origin;
  return Array.from({ length }, (_, index) => {
    let code = 0;
    for (let plane = planeCount - 1; plane >= 0; plane--) code = code * 256 + planes[offset + plane * length + index];
    if (code === 0) return null;
    const integer = base + (code - 1) * step;
    total = isDeltaEncoded ? total + integer : integer;
    return total / 10 ** decimals;
  });
}
