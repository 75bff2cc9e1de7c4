// IEEE 754 single precision, rounded to nearest with ties to even.

localparam logic [30:0] INFINITY = 31'h7f80_0000;
localparam logic [31:0] NOT_A_NUMBER = 32'h7fc0_0000;

// Subnormal numbers have the least exponent, and no leading one.
function automatic logic [9:0] exponent_of(input logic [7:0] field);
  exponent_of = field == 0 ? 10'd1 : 10'(field);
endfunction

function automatic logic [23:0] significand_of(input logic [30:0] magnitude);
  significand_of = {magnitude[30:23] != 0, magnitude[22:0]};
endfunction

// A right shift that leaves a one in the lowest bit if any were lost.
function automatic logic [49:0] shifted_sticky(input logic [49:0] bits, input logic [9:0] distance);
  shifted_sticky = bits >> distance | 50'((bits & ~({50{1'b1}} << distance)) != 0);
endfunction

// The float nearest to some bits, of which the highest has this biased exponent.
function automatic logic [31:0] float_rounded(input logic sign, input logic signed [9:0] top, input logic [49:0] bits);
  logic signed [9:0] exponent;
  logic [49:0] normal;
  logic [30:0] magnitude;
  exponent = top;
  normal = bits;
  for (int power = 5; power >= 0; power--)
    if (normal >> (50 - (1 << power)) == 0) begin
      normal = normal << (1 << power);
      exponent = exponent - 10'(1 << power);
    end
  if (exponent < 1) begin
    normal = shifted_sticky(normal, 10'd1 - exponent);
    exponent = 1;
  end
  // The leading one carries into the exponent, and so may the rounding.
  magnitude = {exponent[7:0] - 8'd1, 23'b0} + 31'(normal[49:26]);
  if (normal[25] && (normal[26] || normal[24:0] != 0)) magnitude = magnitude + 1'b1;
  if (bits == 0) float_rounded = {sign, 31'b0};
  else if (exponent > 254) float_rounded = {sign, INFINITY};
  else float_rounded = {sign, magnitude};
endfunction

function automatic logic [31:0] float_of(input logic [31:0] number);
  float_of = float_rounded(number[31], 10'sd158, {number[31] ? -number : number, 18'b0});
endfunction

function automatic logic [31:0] float_product(input logic [31:0] a, input logic [31:0] b);
  logic [47:0] product;
  logic [9:0] exponent;
  product = significand_of(a[30:0]) * significand_of(b[30:0]);
  exponent = exponent_of(a[30:23]) + exponent_of(b[30:23]) - 10'd126;
  if (a[30:0] < INFINITY && b[30:0] < INFINITY) float_product = float_rounded(a[31] ^ b[31], exponent, {product, 2'b0});
  else if (a[30:0] > INFINITY || b[30:0] > INFINITY || product == 0) float_product = NOT_A_NUMBER;
  else float_product = {a[31] ^ b[31], INFINITY};
endfunction

function automatic logic [31:0] float_sum(input logic [31:0] a, input logic [31:0] b);
  logic [31:0] greater;
  logic [30:0] lesser;
  logic [49:0] high, low;
  {greater, lesser} = a[30:0] < b[30:0] ? {b, a[30:0]} : {a, b[30:0]};
  high = {1'b0, significand_of(greater[30:0]), 25'b0};
  low = {1'b0, significand_of(lesser), 25'b0};
  low = shifted_sticky(low, exponent_of(greater[30:23]) - exponent_of(lesser[30:23]));
  high = a[31] == b[31] ? high + low : high - low;
  if (greater[30:0] < INFINITY) float_sum = float_rounded(greater[31], exponent_of(greater[30:23]) + 10'd1, high);
  else if (lesser == INFINITY && a[31] != b[31]) float_sum = NOT_A_NUMBER;
  else float_sum = greater;
endfunction

// An unsigned number that orders floats.
function automatic logic [31:0] float_rank(input logic [31:0] a);
  float_rank = a[31] ? ~a : {1'b1, a[30:0]};
endfunction

// The integer nearest to a float between two bounds. What is not a number gives the lower.
function automatic logic [31:0] float_clamped(input logic [31:0] a, input logic [31:0] low, input logic [31:0] high);
  logic [31:0] held, whole;
  logic [55:0] fixed;  // with 24 bits after the point
  held = a;
  if (a[30:0] > INFINITY || float_rank(a) < float_rank(low)) held = low;
  if (float_rank(held) > float_rank(high)) held = high;
  fixed = held[30:23] < 126 ? 56'b0 : 56'(significand_of(held[30:0])) << (held[30:23] - 8'd126);
  whole = fixed[55:24] + 32'(fixed[23] && (fixed[24] || fixed[22:0] != 0));
  float_clamped = held[31] ? -whole : whole;
endfunction

// False if either is not a number, and for two zeros.
function automatic logic float_is_less(input logic [31:0] a, input logic [31:0] b);
  float_is_less = a[30:0] <= INFINITY && b[30:0] <= INFINITY && (a[30:0] | b[30:0]) != 0
      && float_rank(a) < float_rank(b);
endfunction

// An exponent, and a significand whose highest bit is set, even for a subnormal number.
function automatic logic [33:0] float_normalised(input logic [30:0] magnitude);
  logic [9:0] exponent;
  logic [23:0] significand;
  exponent = exponent_of(magnitude[30:23]);
  significand = significand_of(magnitude);
  for (int power = 4; power >= 0; power--)
    if (significand >> (24 - (1 << power)) == 0) begin
      significand = significand << (1 << power);
      exponent = exponent - 10'(1 << power);
    end
  float_normalised = {exponent, significand};
endfunction

// Long division, to two bits more than a float has. A third says whether anything is left over.
function automatic logic [31:0] float_quotient(input logic [31:0] a, input logic [31:0] b);
  logic [9:0] a_exponent, b_exponent;
  logic [23:0] dividend, divisor;
  logic [24:0] rest;
  logic [25:0] quotient;
  {a_exponent, dividend} = float_normalised(a[30:0]);
  {b_exponent, divisor} = float_normalised(b[30:0]);
  rest = 25'(dividend);
  for (int place = 25; place >= 0; place--) begin
    quotient[place] = rest >= 25'(divisor);
    rest = (quotient[place] ? rest - 25'(divisor) : rest) << 1;
  end
  if (a[30:0] > INFINITY || b[30:0] > INFINITY || a[30:0] == b[30:0] && (a[30:0] == 0 || a[30:0] == INFINITY))
    float_quotient = NOT_A_NUMBER;
  else if (a[30:0] == INFINITY || b[30:0] == 0) float_quotient = {a[31] ^ b[31], INFINITY};
  else if (a[30:0] == 0 || b[30:0] == INFINITY) float_quotient = {a[31] ^ b[31], 31'b0};
  else float_quotient = float_rounded(a[31] ^ b[31], a_exponent - b_exponent + 10'd127, {quotient, rest != 0, 23'b0});
endfunction

// A bit of the root for each two of the number, likewise.
function automatic logic [31:0] float_root(input logic [31:0] a);
  logic signed [9:0] exponent;
  logic [23:0] significand;
  logic [49:0] square;
  logic [27:0] rest, trial;
  logic [24:0] root;
  {exponent, significand} = float_normalised(a[30:0]);
  square = exponent[0] ? {1'b0, significand, 25'b0} : {significand, 26'b0};
  {rest, root} = '0;
  for (int place = 24; place >= 0; place--) begin
    rest = rest << 2 | 28'(square[2*place+:2]);
    trial = {1'b0, root, 2'b01};
    root = root << 1 | 25'(rest >= trial);
    if (root[0]) rest = rest - trial;
  end
  exponent = exponent + 10'sd127;
  if (a[30:0] == 0 || a == {1'b0, INFINITY}) float_root = a;
  else if (a[31] || a[30:0] > INFINITY) float_root = NOT_A_NUMBER;
  else float_root = float_rounded(1'b0, exponent >> 1, {root, rest != 0, 24'b0});
endfunction
