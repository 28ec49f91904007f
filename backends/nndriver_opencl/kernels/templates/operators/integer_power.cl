if (b < 0 && a != 1 && a != -1) return 0;
uint product = 1;
for (uint square = a, bits = b; bits; bits >>= 1, square *= square)
    product *= bits & 1 ? square : 1;
return (int)product;
