/* Decimal text to numbers: correctly rounded, whatever the process's locale. */
#include <math.h>
#include <stdio.h>

#include "csv.h"

static inline bool is_digit(uint8_t byte) { return (uint8_t)(byte - '0') < 10; }

static inline bool take_sign(Bytes *text) {
    if (text->at == text->end) return false;
    bool negative = *text->at == '-';
    text->at += negative | (*text->at == '+');
    return negative;
}

bool is_word(Bytes text, const char *lower) {
    for (; text.at < text.end; text.at++, lower++)
        if (!*lower || (*text.at | 0x20) != *lower) return false;
    return !*lower;
}

bool parse_int64(Bytes text, int64_t *value) {
    bool negative = take_sign(&text);
    uint64_t size = 0;
    if (text.at == text.end) return false;
    for (; text.at < text.end; text.at++) {
        if (!is_digit(*text.at) || size > INT64_MAX / 10) return false;
        size = size * 10 + (uint64_t)(*text.at - '0');
    }
    if (size > (uint64_t)INT64_MAX + negative) return false;
    *value = (int64_t)(negative ? 0 - size : size);
    return true;
}

/* The C library rounds correctly. It is given digits and an exponent only, since its decimal point follows
   the locale. No digit after the 768th can decide a rounding except by not being zero. */
static double round_slowly(Bytes digits, int64_t exponent, bool single) {
    char text[832];
    size_t size = 0;
    bool dropped = false;
    for (; digits.at < digits.end; digits.at++) {
        if (!is_digit(*digits.at) || (!size && *digits.at == '0')) continue;
        if (size < 800) {
            text[size++] = (char)*digits.at;
        } else {
            dropped |= *digits.at != '0';
            exponent++;
        }
    }
    snprintf(text + size, sizeof text - size, "%ce%lld", dropped ? '1' : '0', (long long)exponent - 1);
    return single ? strtof(text, NULL) : strtod(text, NULL);
}

/* With `single`, the result gives the correctly rounded float32 when it is cast. */
bool parse_float(Bytes text, uint8_t decimal, bool single, double *value) {
    static const double powers[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                    1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    double sign = take_sign(&text) ? -1.0 : 1.0;
    const uint8_t *at = text.at;
    uint64_t mantissa = 0;
    int64_t exponent = 0, count = 0;
    for (; at < text.end && is_digit(*at); at++, count++) mantissa = mantissa * 10 + (uint64_t)(*at - '0');
    if (at < text.end && *at == decimal)
        for (at++; at < text.end && is_digit(*at); at++, count++, exponent--)
            mantissa = mantissa * 10 + (uint64_t)(*at - '0');
    if (!count) {
        bool infinite = is_word(text, "inf") || is_word(text, "infinity");
        *value = infinite ? sign * INFINITY : NAN;
        return infinite || is_word(text, "nan");
    }
    Bytes digits = {text.at, at};
    if (at < text.end) {
        Bytes rest = {at + 1, text.end};
        bool negative = take_sign(&rest);
        int64_t written = 0;
        if ((*at | 0x20) != 'e' || rest.at == rest.end) return false;
        for (; rest.at < rest.end; rest.at++) {
            if (!is_digit(*rest.at)) return false;
            if (written < 100000000000) written = written * 10 + (*rest.at - '0');
        }
        exponent += negative ? -written : written;
    }
    /* One operation on two exact doubles rounds correctly. For a float32, a double that is a few units off
       will do, unless it lies near the midpoint of two floats. */
    if (count <= 19 && exponent >= -22 && exponent <= (single ? 19 : 22) && (single || mantissa >> 53 == 0)) {
        double result = exponent < 0 ? (double)mantissa / powers[-exponent] : (double)mantissa * powers[exponent];
        uint64_t bits;
        memcpy(&bits, &result, 8);
        if (!single || ((bits & 0x1fffffff) - 0x10000000 + 4) > 8) {
            *value = sign * result;
            return true;
        }
    }
    *value = sign * round_slowly(digits, exponent, single);
    return true;
}
