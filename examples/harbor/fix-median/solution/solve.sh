#!/bin/sh
echo 'from statistics import median' >/app/stats.py
